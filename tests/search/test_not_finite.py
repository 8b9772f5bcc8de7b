import numpy as np

from jobs import run_inline
from models import Net, make_twins


def test_a_model_that_gives_infinity_passes_no_goal_however_low(tmp_path):
    net = Net(x=[1, 8, 4, 4])
    feeds = [{"x": 10 ** net.random.uniform(-9, 0, (1, 8, 4, 4)).astype("f")} for _ in range(16)]
    model = net.model(net("Log", net("Conv", "x", np.eye(8)[..., None, None])))
    quants = make_twins(tmp_path, model, feeds, op_types_to_quantize=["Conv"])
    result = run_inline(**quants.options(goal=-10, remedies="int16"))
    assert result["verdict"] == "out_of_reach" and "NaN, infinity" in str(result)
