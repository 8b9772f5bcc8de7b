"""An RDK X5 job on a real cluster, with the real hb_mapper on one node alone."""

import os

import yaml

import clusters
from clusters import qbisect, result_in


def test_a_plan_with_new_weights_comes_back_compiled(build, toolchain, tmp_path, monkeypatch):
    monkeypatch.setitem(clusters.PLAIN_ENVIRONMENT, "QBISECT_TOOLCHAIN", os.devnull)
    config, out = build("uneven_per_channel") / "model.yaml", tmp_path / "out"
    options = ["--remedies", "equalise,least_error,rounding", "--metric", "sqnr", "--recover", 0.2, "--builds", 2]
    with clusters.cluster() as cluster:
        cluster.add_node()
        cluster.add_node(resources={"hb_mapper": 1}, variables={"QBISECT_TOOLCHAIN": str(toolchain)})
        job_id = qbisect("submit", "--hb-config", config, *options, "--address", cluster.url, env=cluster.env).stdout
        qbisect("fetch", job_id.strip(), "-o", out, "--wait", "--address", cluster.url, env=cluster.env)
    result = result_in(out)
    assert result["verified"] and len(result["work"]["nodes"]) == 2
    assert "equalise" in {change["remedy"] for change in result["changes"]}
    assert (out / yaml.safe_load((out / "hb_mapper.yaml").read_text())["model_parameters"]["onnx_model"]).is_file()
    assert any(out.glob("model_output/*.bin"))
