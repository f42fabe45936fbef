from tests.rig import spar


def test_the_demo_refuses_a_bad_candidate_promotes_a_good_one_and_leaves_a_working_workspace(tmp_path):
    done = spar("demo", "--dir", tmp_path, "--seconds", 1500, "--promotions", 1, "--json", timeout=3000)
    assert done.returncode == 0, done.stderr
    versions = done.json["versions"]
    assert versions[1]["state"] == "refused"
    assert versions[done.json["deployed"] - 1]["origin"] == "trainer"
    assert f"getting its actions from version {done.json['deployed']} again" in done.stderr
    assert all(version["verdict"] == "pass" for version in versions[1:] if version["measured"] is not None)
    assert (tmp_path / "spar-demo.png").read_bytes().startswith(b"\x89PNG")
    assert spar("status", "--dir", tmp_path, "--json").json["deployed"]["version"] == done.json["deployed"]
    assert spar("audit", "verify", "--dir", tmp_path).returncode == 0
