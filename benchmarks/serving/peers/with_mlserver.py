from typing import Any

from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

from benchmarks.serving.peers.session import actions


class Policy(MLModel):  # type: ignore[misc]
    async def predict(self, payload: Any) -> Any:
        output = NumpyCodec.encode_output("action", actions(NumpyCodec.decode_input(payload.inputs[0])))
        return InferenceResponse(model_name=self.name, outputs=[output])
