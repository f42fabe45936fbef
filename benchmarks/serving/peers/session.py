import os
from typing import Any

import numpy as np
import onnxruntime

_options = onnxruntime.SessionOptions()
_options.intra_op_num_threads = _options.inter_op_num_threads = 1
_session = onnxruntime.InferenceSession(os.environ["POLICY"], _options)


def actions(observations: Any) -> Any:
    return _session.run(None, {"observation": np.asarray(observations, np.float32)})[0]
