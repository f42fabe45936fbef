"""Classifiers as scikit-learn, LightGBM and XGBoost export them by default."""

import warnings
from itertools import product

import lightgbm
import numpy as np
import onnxmltools
import onnxruntime
import pandas as pd
import pyarrow.parquet as pq
import pytest
import skl2onnx
import xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn import (
    compose,
    ensemble,
    linear_model,
    multiclass,
    naive_bayes,
    neighbors,
    neural_network,
    pipeline,
    preprocessing,
    svm,
)
from sklearn.feature_extraction.text import TfidfVectorizer

from spar import Client
from spar.errors import BadInput
from spar.policy.exported import exported
from spar.policy.loading import make_policy
from spar.policy.observations import observations_of
from spar.policy.runner import Runner
from spar.policy.spec import Spaces
from spar.settings import PolicySettings
from spar.training.trainer import Trainer
from tests import graphs, rig, tasks
from tests.outside import loops

X = np.random.default_rng(0).normal(size=(300, 4)).astype("f")
BEST = X[:, :3].argmax(axis=1)
LABELS = {"numbers": BEST, "two": 1 * (BEST > 0), "gaps": np.array([7, 3, 40])[BEST], "text": np.array([*"ébc"])[BEST]}
MODELS = {
    "logistic": linear_model.LogisticRegression,
    "ridge": linear_model.RidgeClassifier,
    "forest": lambda: ensemble.RandomForestClassifier(5, random_state=0),
    "boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=5),
    "perceptron": lambda: neural_network.MLPClassifier(8, max_iter=20, random_state=0),
    "bayes": naive_bayes.GaussianNB,
    "neighbours": neighbors.KNeighborsClassifier,
    "margins": svm.LinearSVC,
    "kernel": svm.SVC,
    "descent": lambda: linear_model.SGDClassifier(random_state=0),
    "pairs": lambda: multiclass.OneVsOneClassifier(svm.LinearSVC()),
    "rest": lambda: multiclass.OneVsRestClassifier(svm.LinearSVC()),
    "lightgbm": lambda: lightgbm.LGBMClassifier(n_estimators=5, verbose=-1),
    "xgboost": lambda: xgboost.XGBClassifier(n_estimators=5),
}
NOT_EXPORTED = {("xgboost", "gaps"), ("xgboost", "text"), ("pairs", "text"), ("rest", "two")}
"""XGBoost takes no such labels. For the others, skl2onnx gives an invalid graph, and one with wrong labels."""
CITIES = {"Oslo": "skis", "Lima": "sandals", "007": "hat"}


def converted(model, x, y):
    with warnings.catch_warnings(action="ignore"):
        model.fit(x, y)
        convert = {"lightgbm": onnxmltools.convert_lightgbm, "xgboost": onnxmltools.convert_xgboost}
        if own := convert.get(type(model).__module__.partition(".")[0]):
            return own(model, initial_types=[("input", FloatTensorType([None, x.shape[1]]))])
        return skl2onnx.to_onnx(model, x[:1])


def served(policy, observations):
    runner = Runner(policy)
    distribution, faults = runner.distribution(observations_of(observations, policy.spec.spaces))
    assert not faults.any()
    return runner.actions.served(distribution.mode())


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(("name", "labels"), [own for own in product(MODELS, LABELS) if own not in NOT_EXPORTED])
def test_a_default_export_needs_no_settings_and_gives_the_model_s_own_labels(name, labels):
    graph = converted(model := MODELS[name](), X, LABELS[labels])
    policy, wanted = rig.policy_of(graph, exploration="epsilon_greedy"), model.predict(X).tolist()
    assert served(policy, X) == wanted
    session = onnxruntime.InferenceSession(exported(policy).SerializeToString())
    assert session.run(None, {policy.spec.inputs[0]: X})[0].tolist() == wanted
    assert name in ("kernel", "neighbours", "pairs", "rest") or not Runner(policy).sandboxed
    assert make_policy(policy.graph, PolicySettings(exploration="epsilon_greedy")).digest == policy.digest


def test_a_policy_that_is_nearly_always_at_fault_is_no_standard(tmp_path):
    broken, sound = (tasks.save(tasks.linear(gain), tmp_path / f"{gain}.onnx") for gain in (np.nan, 0.1))
    task = "--env", "tests.tasks:Copy", "--return-range", 0, 10
    for words in (("certify", sound, "--against", broken), ("init", "--policy", broken, "--dir", tmp_path / "w")):
        done = rig.spar(*words, *task)
        assert (done.returncode, "no finite action in 100% of its episodes" in done.stderr) == (2, True)


def test_the_client_sends_a_pandas_row_by_its_names(tmp_path):
    rig.make_workspace(tmp_path, shopkeeper(CITIES), loops.SHOP)
    frame = pd.DataFrame(visits()[:5])
    with rig.serving(tmp_path) as (_, url), Client(url) as client:
        assert client.decide(frame.iloc[0]).action == CITIES[frame.city[0]]
        assert [reply.action for reply in client.step_many([None] * 5, frame)] == frame.city.map(CITIES).tolist()


def test_a_softmax_explores_by_the_model_s_own_probabilities():
    graph = converted(model := linear_model.LogisticRegression(), X, LABELS["gaps"])
    distribution, _ = Runner(rig.policy_of(graph, exploration="softmax", exploration_scale=1)).distribution(X)
    chances = np.exp([distribution.log_prob(np.full(len(X), label)) for label in model.classes_]).T
    np.testing.assert_allclose(chances, model.predict_proba(X), atol=1e-5)


def test_classes_meet_the_task_s_actions_by_their_values():
    graph = converted(model := linear_model.LogisticRegression(), X, np.array([4, 0, 3])[BEST])
    for policy in (
        rig.policy_of(graph, Spaces(observation_shape=(4,), n_actions=6)),
        rig.policy_of(graph, n_actions=6),
    ):
        assert (policy.spec.spaces.n_actions, served(policy, X)) == (6, model.predict(X).tolist())
    with pytest.raises(BadInput, match="the class 4, and the task takes one of 4"):
        rig.policy_of(graph, Spaces(observation_shape=(4,), n_actions=4))


def test_where_any_whole_number_is_an_action_a_classifier_gives_its_label():
    graph = converted(model := linear_model.LogisticRegression(), X, LABELS["gaps"])
    assert served(rig.policy_of(graph, Spaces(observation_shape=(4,))), X) == model.predict(X).tolist()


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
@pytest.mark.parametrize(
    "make",
    [
        lambda: lightgbm.LGBMRegressor(n_estimators=9, verbose=-1),
        lambda: xgboost.XGBRegressor(n_estimators=9),
        linear_model.Ridge,
    ],
)
def test_a_regressor_ranks_items_in_spar_and_out_of_it(make):
    policy = rig.policy_of(converted(model := make(), X, X[:, 0] + X[:, 1]), output_kind="items", slate_size=3)
    (slate,) = served(policy, [X])
    assert model.predict(X)[slate] == pytest.approx(np.sort(model.predict(X))[:-4:-1])
    session = onnxruntime.InferenceSession(exported(policy).SerializeToString())
    assert (session.run(None, {policy.spec.inputs[0]: X})[0].tolist(), Runner(policy).sandboxed) == ([slate], False)


def test_the_trainer_takes_over_from_a_classifier_with_its_labels(tmp_path, clock):
    graph = converted(linear_model.LogisticRegression(), X, LABELS["gaps"])
    workspace = rig.make_workspace(tmp_path, graph, loops.SHOP, policy={"exploration": "epsilon_greedy"})
    with rig.served(workspace) as client:
        reply = loops.posted(client, "/v1/act/batch", observations=X.tolist() * 4)
        loops.posted(client, "/v1/rewards/batch", episode_ids=reply["episode_ids"], values=[1] * 1200)
    clock.passes(61)
    (trainer := Trainer(workspace)).tick()
    student = served(workspace.policies.get(trainer.progress.base), X)
    assert np.mean(student == np.array(served(workspace.policy(1), X))) > 0.95


def test_settings_say_what_a_graph_does_not_show_and_the_error_shows_their_lines():
    chances = graphs.graph("(float[N, 3] x) => (float[N, 3] y)", "y = Softmax(x)")
    index = graphs.graph("(float[N, 1] x) => (int64[N, 1] y)", "y = Cast<to = 7>(x)")
    for graph, line in ((chances, 'output_kind = "probabilities"'), (index, "n_actions = ")):
        with pytest.raises(BadInput) as error:
            rig.policy_of(graph, exploration="epsilon_greedy")
        assert line in "".join(error.value.__notes__)
    policy = rig.policy_of(chances, output_kind="probabilities", exploration="softmax", exploration_scale=1)
    distribution, _ = Runner(policy).distribution(np.log([[0.1, 0.2, 0.7]]))
    assert np.exp(distribution.log_prob(np.array([2]))) == pytest.approx(0.7)
    assert rig.policy_of(index, n_actions=5, exploration="epsilon_greedy").spec.spaces.n_actions == 5
    assert rig.policy_of(graphs.masking(), exploration="epsilon_greedy").spec.spaces.n_actions == 3


def test_a_text_is_classified_whole():
    texts = np.array(["lost my card", "where is my money", "card was stolen", "money has not come"] * 5)
    model = pipeline.make_pipeline(TfidfVectorizer(), linear_model.LogisticRegression())
    policy = rig.policy_of(converted(model, texts, ["card", "transfer"] * 10))
    assert served(policy, ["My CARD, please", {"X": "money?"}]) == ["card", "transfer"]


def visitors(count=600, rng=np.random.default_rng(1)):  # noqa: B008
    return pd.DataFrame(
        {
            "age": rng.normal(40, 9, count).astype("f"),
            "city": rng.choice([*CITIES], count),
            "visits-7d": rng.integers(1, 4, count),
        }
    )


def shopkeeper(tastes, encoder=preprocessing.OneHotEncoder):
    frame = visitors()
    columns = compose.make_column_transformer(
        (preprocessing.StandardScaler(), ["age"]), (encoder(), ["city", "visits-7d"])
    )
    return converted(
        pipeline.make_pipeline(
            columns, ensemble.RandomForestClassifier(3, random_state=0, bootstrap=False, max_features=None)
        ),
        frame,
        frame.city.map(tastes),
    )


MISTAKEN = CITIES | {"Lima": "hat", "007": "sandals"}


def visits():
    return visitors().rename(columns={"visits-7d": "visits_7d"}).to_dict("records")


@pytest.mark.parametrize("evidence", ["off_policy", "canary"])
def test_named_columns_and_text_labels_go_through_the_whole_loop(tmp_path, clock, evidence):
    sections = {
        "gate": {"evidence": evidence, "canary_share": [0.5]},
        "policy": {"exploration": "epsilon_greedy", "exploration_scale": 0.3},
    }
    workspace = rig.make_workspace(tmp_path, shopkeeper(MISTAKEN), loops.SHOP, **sections)
    with rig.served(workspace) as client:
        version = loops.decided_live(
            workspace, client, clock, shopkeeper(CITIES), visits, lambda seen, action: action == CITIES[seen["city"]]
        )
        assert (version.verdict, version.lift_lower_bound < 0.7 * 2 / 3) == ("pass", True)
        session = loops.exported(workspace, client, version.number)
        feeds = {
            "age": np.full((200, 1), 30, "f"),
            "city": np.full((200, 1), "007", object),
            "visits_7d": np.ones((200, 1), int),
        }
        assert set(session.run(None, feeds)[0]) == {"hat"}
        assert 0.7 < loops.inferred(client, **feeds).count("hat") / 200 < 0.9
        assert [own["datatype"] for own in client.get("/v2/models/policy").json()["inputs"]] == [
            "FP32",
            "BYTES",
            "INT64",
        ]
    episodes = loops.tables(workspace)[1]
    for seen in (pq.read_table(workspace.experience)["observation"][0].as_py(), episodes.observations[0][0]):
        assert {name: type(value) for name, value in seen.items()} == {"age": float, "city": str, "visits_7d": int}


@pytest.mark.parametrize("encoder", [preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder])
def test_a_bad_row_is_named_and_spoils_no_other(tmp_path, encoder):
    good = {"age": 30, "city": "Oslo", "visits_7d": 1}
    with rig.served(rig.make_workspace(tmp_path, shopkeeper(CITIES, encoder), loops.SHOP)) as client:
        for change, said in (
            ({"city": "Paris"}, "observation.city is 'Paris', which is not among its categories"),
            ({"visits_7d": 9}, "observation.visits_7d is 9"),
            ({"city": 7}, "observation.city: must be text"),
            ({"city": "x" * 70_000}, "over the limit of 65,536 characters"),
            ({"age": "30"}, "observation.age: must be numbers"),
            ({"age": None}, "observation.age: must hold only"),
            ({"age": [1, 2]}, "observation.age: has shape [2]"),
            ({"visits_7d": 1.5}, "observation.visits_7d: must hold only finite numbers that fit int64"),
            ({"town": "Oslo"}, "There is no part town"),
        ):
            refusal = client.post("/v1/act/batch", json={"observations": [good, good | change]})
            assert (
                refusal.status_code,
                said.replace("observation.", "")
                in refusal.text.replace("observation.", "").replace("observations.1.", ""),
            ) == (422, True), refusal.text
            assert "Row 1" in refusal.text or "observations.1" in refusal.text
        assert loops.posted(client, "/v1/act", observation=good)["action"] == "skis"


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_a_log_with_text_is_read_by_the_names_of_its_columns(tmp_path, suffix):
    rng, log = np.random.default_rng(2), visitors(3000)
    log = log.sort_values("city", key=lambda city: city != "007", kind="stable").iloc[[0, *rng.permutation(3000)]]
    log["shown"], log["probability"] = rng.choice([*CITIES.values(), "scarf"], len(log)), 0.25
    log["reward"] = 1 * (log.shown == log.city.map(CITIES))
    (log.to_csv if suffix == ".csv" else log.to_parquet)(path := tmp_path / f"log{suffix}", index=False)
    options = "--logs", path, "--column", "action=shown", "--horizon", 1, "--return-range", 0, 1, "--against", "logged"
    for tastes, lift in ((CITIES, 0.75), (MISTAKEN, 0.083)):
        found = rig.spar("plan", tasks.save(shopkeeper(tastes), tmp_path / "p.onnx"), *options, "--json").json
        assert found["pilot_mean"] == pytest.approx(0.25 + lift, abs=0.08)
    assert rig.spar("certify", tasks.save(shopkeeper(CITIES), tmp_path / "p.onnx"), *options).returncode == 0
    found = rig.spar(
        "inspect", path, "--column", "action=shown", "--column", "observation=age,city", "--horizon", 1, "--json"
    ).json
    assert (found["features"], found["steps"]) == (["age", "city"], 3001)


def test_the_open_bandit_logs_as_they_are(tmp_path):
    if not (path := rig.ROOT.parent / "shared" / "data" / "datasets" / "open-bandit" / "men-random.csv").exists():
        pytest.skip("the Open Bandit Dataset is not here")
    log, names = pd.read_csv(path), [f"user_feature_{at}" for at in range(4)]
    model = pipeline.make_pipeline(
        compose.make_column_transformer((preprocessing.OneHotEncoder(handle_unknown="ignore"), names)),
        linear_model.LogisticRegression(),
    )
    policy = tasks.save(converted(model, log[log.click == 1][names], log.item_id[log.click == 1]), tmp_path / "p.onnx")
    columns = "--column", "action=item_id", "--column", "reward=click", "--horizon", 1, "--json"
    assert rig.spar("inspect", path, "--column", "observation=user_feature_*", *columns).json["features"] == names
    question = policy, "--logs", path, "--against", "logged", "--return-range", 0, 1, *columns
    wanted = (34 * log.click * (model.predict(log[names]) == log.item_id)).mean()
    assert rig.spar("plan", *question).json["pilot_mean"] == pytest.approx(wanted, rel=1e-4)
    assert "one position of a slate" in rig.spar("certify", *question).json["claim"]["assumptions"][0]
