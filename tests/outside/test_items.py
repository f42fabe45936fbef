"""Requests that bring their own items, slates of them, token ids and images."""

import base64
from itertools import permutations

import lightgbm
import numpy as np
import pandas as pd
import pytest

from spar import Client
from spar.policy.observations import observations_of
from spar.policy.runner import Runner
from tests import graphs, rig
from tests.outside import loops, simulators
from tests.outside.test_classifiers import converted
from tests.outside.ways import certify, env_of

RNG = np.random.default_rng(0)
EXPLORING = {"exploration": "epsilon_greedy", "exploration_scale": 0.5}


def scorer(weights, form="sets"):
    """An item's score is its features times the weights, times the user's one number."""
    w = f"w = Constant<value = float[2, 1] {{{weights[0]}, {weights[1]}}}>() own = MatMul(items, w) "
    if form == "sets":
        body = "axis = Constant<value_ints = [2]>() flat = Squeeze(own, axis) scores = Mul(flat, user)"
        return graphs.graph("(float[N, M, 2] items, float[N, 1] user) => (float[N, M] scores)", w + body)
    items, user = {"rows": ("M", "M"), "shared": ("M", 1), "fixed": (1, 1)}[form]
    return graphs.graph(
        f"(float[{items}, 2] items, float[{user}, 1] user) => (float[{items}, 1] scores)", w + "scores = Mul(own, user)"
    )


def visits(count=300):
    return [
        {"items": RNG.random((RNG.integers(1, 6), 2)).tolist(), "user": RNG.choice([-1, 1]).item()}
        for _ in range(count)
    ]


def ranked(seen):
    return np.argsort(-seen["user"] * np.array(seen["items"])[:, 0]).tolist()


@pytest.mark.parametrize(
    ("form", "size", "evidence"),
    [("sets", None, "off_policy"), ("rows", 2, "off_policy"), ("shared", None, "canary"), ("fixed", 3, "canary")],
)
def test_items_and_slates_go_through_the_whole_loop(tmp_path, clock, form, size, evidence):
    policy = EXPLORING | {"slate_size": size} | ({} if form == "sets" else {"items": ["items"]})
    workspace = rig.make_workspace(
        tmp_path, scorer((0, 1), form), loops.SHOP, policy=policy, gate={"evidence": evidence, "canary_share": [0.5]}
    )

    def clicked(seen, action):
        assert len(np.ravel(action)) == len(set(np.ravel(action))) == min(size or 1, len(seen["items"]))
        return np.ravel(action)[0] == ranked(seen)[0]

    with rig.served(workspace) as client:
        version = loops.decided_live(workspace, client, clock, scorer((1, 0), form), visits, clicked)
        assert (version.verdict, version.lift_lower_bound < 0.28) == ("pass", True)
        session = loops.exported(workspace, client, version.number)
        items, user = np.float32([[[0.1, 0.9], [0.8, 0]]]), np.float32([[1]])
        assert np.ravel(loops.inferred(client, items=items, user=user))[0] in (0, 1)
    if form != "fixed":
        feeds = {"items": items if form == "sets" else items[0], "user": user.repeat(2 if form == "rows" else 1, 0)}
        assert session.run(None, feeds)[0].tolist() == [[1, 0] if size else 1]
    log, episodes = loops.tables(workspace)
    assert {len(seen["items"]) for seen in log.observation.dropna()} == {1, 2, 3, 4, 5}
    assert len(episodes.observations[0][0]["items"][0]) == 2


@pytest.mark.parametrize("exploration", ["epsilon_greedy", "softmax"])
def test_a_slate_s_propensity_is_the_chance_of_that_slate(exploration):
    policy = rig.policy_of(scorer((1, 0)), slate_size=2, exploration=exploration, exploration_scale=0.5)
    seen = observations_of([{"items": [[0.2, 0], [0.9, 0], [0.4, 0]], "user": 1}, visits(1)[0]], policy.spec.spaces)
    distribution, _ = Runner(policy).distribution(seen[[0] * 20_000 + [1]])
    drawn = distribution.sample(np.random.default_rng(0))[:-1]
    slates = list(permutations(range(3), 2))
    chances = [np.exp(distribution.log_prob(np.tile(slate, (20_001, 1))))[0] for slate in slates]
    assert sum(chances) == pytest.approx(1)
    assert [(drawn == slate).all(axis=1).mean() for slate in slates] == pytest.approx(chances, abs=0.012)
    second = np.exp(distribution.log_prob(np.tile([-2, 0], (20_001, 1))))[:-1].mean()
    assert second == pytest.approx((drawn[:, 1] == 0).mean(), abs=0.012)


def test_a_tree_model_scores_items_by_the_chance_of_a_click(tmp_path):
    x = RNG.random((500, 3)).astype("f")
    graph = converted(model := lightgbm.LGBMClassifier(n_estimators=9, verbose=-1), x, 1 * (RNG.random(500) < x[:, 1]))
    with rig.served(rig.make_workspace(tmp_path, graph, loops.SHOP, policy={"output_kind": "items"})) as client:
        reply = loops.posted(client, "/v1/act/batch", observations=[x[:9].tolist(), x[9:].tolist() * 8])
    chances = model.booster_.predict(x)
    assert chances[reply["actions"][0]] == chances[:9].max()
    assert chances[9 + reply["actions"][1] % 491] == chances[9:].max()


def test_bad_items_are_named_and_each_position_has_its_reward(tmp_path, clock):
    workspace = rig.make_workspace(
        tmp_path, scorer((1, 0)), {"task": {"return_range": (0, 9), "horizon": 1}}, policy={"slate_size": 2}
    )
    good = {"items": [[0, 1], [1, 0], [2, 2]], "user": 1}
    with rig.served(workspace) as client:
        for items, said in (
            ([], "is empty"),
            ([[1, 2], [3]], "must be numbers of shape [2]"),
            ([[1, 2, 3]], "has shape [3]"),
            (5, "must be a list"),
            ([[1, 2]] * 4097, "over the limit of 4,096"),
        ):
            refusal = client.post("/v1/act/batch", json={"observations": [good, good | {"items": items}]})
            assert (
                refusal.status_code,
                refusal.json()["detail"][:5],
                "observation.items: " + said[:5] in refusal.text or said in refusal.text,
            ) == (422, "Row 1", True)
        reply = loops.posted(client, "/v1/act", observation=good)
        assert reply["action"] == [2, 1]
        name = reply["episode_id"]
        assert "from 0 to 1" in client.post("/v1/rewards", json={"episode_id": name, "value": 1, "position": 2}).text
        loops.posted(
            client, "/v1/rewards/batch", episode_ids=[name] * 2, values=[1, 3], positions=[0, 1], event_ids=["a", "b"]
        )
    clock.passes(61)
    (row,) = loops.tables(workspace)[1].to_dict("records")
    assert (row["return"], dict(row["metrics"])) == (4, {"position_0": 1, "position_1": 3})


@pytest.mark.parametrize("by_position", [False, True])
def test_a_log_of_slates_is_weighted_whole_or_by_position_and_says_which(tmp_path, by_position):
    items = RNG.random((6000, 4, 2)).round(3)
    slates = RNG.random((6000, 4)).argsort(axis=1)[:, :2]
    clicks = np.take_along_axis(items[:, :, 0], slates, 1)
    log = pd.DataFrame(
        {
            "items": items.tolist(),
            "user": 1,
            "action": slates.tolist(),
            "reward": clicks.mean(axis=1),
            "probability": 1 / 12,
        }
    )
    if by_position:
        log = pd.concat(
            log.assign(
                episode_id=log.index, position=at + 1, action=slates[:, at], reward=clicks[:, at], probability=1 / 4
            )
            for at in (0, 1)
        ).sort_index()
    log.to_csv(tmp_path / "log.csv", index=False)
    found = certify(
        tmp_path, scorer((1, 0)), "--logs", "log.csv", "--horizon", 1, floor=0.6, policy={"slate_size": 2}
    ).json
    assert (found["verdict"], len(found["claim"]["assumptions"])) == ("pass", by_position)
    assert certify(
        tmp_path, scorer((1, 0)), "--logs", "log.csv", "--horizon", 1, floor=0.72, policy={"slate_size": 2}
    ).returncode in (1, 3)


@pytest.mark.parametrize("size", [None, 2])
def test_items_in_a_simulator(tmp_path, size):
    env = "--env", env_of(tmp_path, "Shelf", size=size), "--workers", 1
    for weights, verdict in (((1, 0), "pass"), ((0, 1), "fail")):
        assert (
            certify(tmp_path, scorer(weights), *env, floor=0.8, policy={"slate_size": size} if size else None).json[
                "verdict"
            ]
            == verdict
        )


def test_a_client_plays_a_simulator_whose_items_run_out(tmp_path):
    task = {"env": "tests.outside.simulators:Shelf", "return_range": (0, 1)}
    rig.make_workspace(tmp_path, scorer((1, 0)), {"task": task, "gate": {"floor": 0.5, "workers": 1}})
    with rig.serving(tmp_path) as (_, url), Client(url) as client:
        assert client.play(simulators.Shelf(), 5, seed=0) == [1] * 5


def test_token_ids_of_any_length_need_no_mask_and_take_one(tmp_path, clock):
    model = graphs.graph(
        "(int64[N, T] input_ids, int64[N, T] attention_mask, int64[N, T] token_type_ids) => (float[N, 2] logits)",
        "kept = Mul(input_ids, attention_mask) all = Add(kept, token_type_ids) axis = Constant<value_ints = [1]>() "
        "sum = ReduceSum(all, axis) x = Cast<to = 1>(sum) ten = Constant<value_float = 10.0>() over = Sub(x, ten) "
        "under = Neg(over) logits = Concat<axis = 1>(under, over)",
    )
    workspace = rig.make_workspace(tmp_path, model, loops.SHOP)
    with rig.served(workspace) as client:
        rows = [[9], [5, 6], {"input_ids": [5, 6], "attention_mask": [1, 0]}, {"input_ids": [4, 4, 4]}]
        assert loops.posted(client, "/v1/act/batch", observations=rows)["actions"] == [0, 1, 0, 1]
        assert loops.inferred(client, input_ids=np.array([[5, 6], [1, 2]])) == [1, 0]
        assert (
            "as long as input_ids"
            in client.post("/v1/act", json={"observation": {"input_ids": [1], "attention_mask": [1, 1]}}).text
        )
    clock.passes(61)
    assert loops.tables(workspace)[0].observation[3]["input_ids"].tolist() == [4, 4, 4]


def test_an_image_travels_and_is_kept_as_bytes(tmp_path):
    model = graphs.graph(
        "(uint8[N, 2, 3, 1] image) => (float[N, 6] logits)", "x = Cast<to = 1>(image) logits = Flatten(x)"
    )
    workspace, image = (
        rig.make_workspace(tmp_path, model, loops.SHOP, server={"reward_window": 0}),
        np.uint8([1, 2, 3, 255, 5, 6]).reshape(2, 3, 1),
    )
    with rig.serving(tmp_path) as (_, url), Client(url) as client:
        assert client.decide(image).action == client.decide(base64.b64encode(image).decode()).action == 3
        assert [reply.action for reply in client.step_many([None] * 2, np.array([image, 255 - image]))] == [3, 0]
        with pytest.raises(ValueError, match=r"has shape \[3, 2, 1\]"):
            client.decide(image.reshape(3, 2, 1))
    log, episodes = loops.tables(workspace)
    assert log.observation[0].dtype == episodes.observations[0][0].dtype == np.uint8


@pytest.mark.parametrize(
    ("last", "status"), [([9, 0], 200), ([9], 422), ([9, None], 422), ([9, "0"], 422), ([9, 1e39], 422), ("ab", 422)]
)
def test_a_long_list_of_items_is_read_as_a_short_one_is(tmp_path, last, status):
    with rig.served(rig.make_workspace(tmp_path, scorer((1, 0)), loops.SHOP)) as client:
        for count in (1, 200):
            seen = {"items": [*RNG.random((count, 2)).tolist(), last], "user": 1}
            response = client.post("/v1/act", json={"observation": seen})
            assert (response.status_code, response.json().get("action", count)) == (status, count)
            assert client.post("/v1/act", json={"observation": seen, "rewards": 1}).status_code == 422
