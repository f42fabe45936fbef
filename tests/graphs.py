"""Graphs of the kinds that other tools export, in ONNX's text form."""

import onnx.parser


def graph(signature, body):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> policy {signature} {{ {body} }}')


def summing(source="memory_in", target="memory_out", shape="N, 1"):
    """Its action is the sum of the episode's observations so far."""
    return graph(
        f"(float[N, 1] obs, float[{shape}] {source}) => (float[N, 1] action, float[{shape}] {target})",
        f"flat = Constant<value_ints = [-1, 1]>() before = Reshape({source}, flat) action = Add(obs, before) "
        f"own = Shape({source}) {target} = Reshape(action, own)",
    )


def two_parts():
    """Its action is goal − position[0], and `goal` is an integer."""
    return graph(
        "(float[N, 2] position, int64[N, 1] goal) => (float[N, 1] action, float[N, 1] value)",
        "first, value = Split<axis = 1, num_outputs = 2>(position) wanted = Cast<to = 1>(goal) "
        "action = Sub(wanted, first)",
    )


def sampling():
    return graph("(float[N, 1] obs) => (float[N, 1] action)", "noise = RandomNormalLike(obs) action = Add(obs, noise)")


def masking():
    """The index of the largest allowed observation."""
    return graph(
        "(float[N, 3] obs, float[N, 3] action_masks) => (int64[N] action)",
        "penalty = Log(action_masks) scores = Add(obs, penalty) action = ArgMax<axis = 1, keepdims = 0>(scores)",
    )


def slow(size=700, products=8):
    """The identity, after some large matrix products for each row."""
    chain = " ".join(f"m{index + 1} = MatMul(m{index}, m0)" for index in range(products))
    return graph(
        "(float[1, 1] obs) => (float[1, 1] action)",
        f"shape = Constant<value_ints = [{size}, {size}]>() zero = Sub(obs, obs) m0 = Expand(zero, shape) {chain} "
        f"nothing = ReduceSum(m{products}) action = Add(obs, nothing)",
    )


def looping(over=1.5, gain=1.0):
    """`gain` times the observation, but only after a loop that never ends if any observation is over a limit."""
    return graph(
        "(float[N, 1] obs) => (float[N, 1] action)",
        f"""limit = Constant<value_float = {over}>() largest = ReduceMax<keepdims = 0>(obs) go = Greater(largest, limit)
        same = Loop<body = body (int64 i, bool going, float[N, 1] x) => (bool on, float[N, 1] y) {{
            on = Identity(going) y = Identity(x)
        }}>("", go, obs)
        gain = Constant<value_float = {gain}>() action = Mul(same, gain)""",
    )


def greedy(over=1.5):
    """The identity, but it first fills 16 GB of memory if any observation is over a limit."""
    return graph(
        "(float[N, 1] obs) => (float[N, 1] action)",
        f"""limit = Constant<value_float = {over}>() largest = ReduceMax<keepdims = 0>(obs) go = Greater(largest, limit)
        count = Cast<to = 7>(go) many = Constant<value_ints = [4000000000]>() size = Mul(count, many)
        zeros = ConstantOfShape(size) nothing = ReduceSum(zeros) action = Add(obs, nothing)""",
    )
