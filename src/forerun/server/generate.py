"""/generate: `NativeRequest` with responses that are encoded incrementally."""

from collections import defaultdict
from typing import Any

from forerun.api.answer import Piece
from forerun.api.frontend import Frontend
from forerun.api.lazy import BATCH_VALUES, LazyList
from forerun.api.native import NativeRequest, Reply
from forerun.server.bodies import MAX_ANSWERS, GenerateBody
from forerun.server.serialization import CumulativeJson
from forerun.server.unsupported import reject_ignored_fields


class GenerateRequest(NativeRequest):
    def __init__(self, frontend: Frontend, body: GenerateBody) -> None:
        reject_ignored_fields(body, frontend.settings)
        super().__init__(frontend, vars(body) | body.unknown(), most_answers=MAX_ANSWERS)
        self._encoded_outputs: dict[int, dict[str, CumulativeJson]] = {}  # by sequence index, then by field name

    def whole(self, pieces: list[Piece]) -> Any:
        responses = (self._reply(piece, self._output(piece)) for piece in pieces)
        return LazyList(responses, BATCH_VALUES) if self._many else next(responses)

    def _build_event_output(self, piece: Piece, cumulative: bool) -> Reply:
        output = self._output(piece)
        if not cumulative:
            return output
        totals = self._encoded_outputs.pop(piece.answer.index, None) or defaultdict(CumulativeJson)
        if piece.finish is None:
            self._encoded_outputs[piece.answer.index] = totals
        return {name: totals[name].extend(addition) for name, addition in output.items()}
