"""One choice: sampled tokens go in, and deltas with text, offsets and stops come out."""

from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple

from completiond.core.events import Delta, Entries, Entry, PromptScores, Token
from completiond.core.plan import Plan, Prompt
from completiond.core.repetition import LoopFinder
from completiond.core.vocabulary import TextDecoder, Vocabulary


class _Held(NamedTuple):
    token: Token
    start: int
    end: int


class Choice:
    """Tokens are taken one at a time, so how an engine groups them cannot change the result.

    Positions count characters from the start of the prompt, or from 0 if the plan says so.
    Between calls, until the choice has finished:

    - The text before `_sent` has been released, and `_unsent` is the rest of what is decoded.
      The decoder keeps the bytes of an unfinished character.
    - `_held` has the unreleased tokens in order. Their text is `_unsent`.
    - `_tail` is the longest end of the text that could grow into a stop. Unless stops are kept in
      the output, a token that reaches into it is held, so nothing sent is ever taken back.
    - Each sampled id is in exactly one of a sent delta, `_held` and `_silent`.
    """

    def __init__(
        self, plan: Plan, prompt: Prompt, vocabulary: Vocabulary, index: int, seed: int | None
    ) -> None:
        self._reply = plan.reply
        self._min_tokens = plan.sampling.min_tokens
        self._stops = plan.stops
        self._stop_ids = plan.sampling.stop_ids
        self._prompt = prompt
        self._vocabulary = vocabulary
        self._index = index
        self.seed = seed
        self._listing = plan.reply.logprobs is not None

        self._sent = 0 if plan.reply.offsets_from_zero else len(prompt.text)
        self._decoder = TextDecoder(self._sent, prompt.unfinished)
        self._unsent = ""
        self._held: deque[_Held] = deque()
        self._silent: list[int] = []  # Released ids that had no text to make a chunk of.
        self._tail = ""
        self._prompt_ids: Sequence[int] | None = prompt.ids
        self._prompt_scores: PromptScores | None = None
        self._pending = b""
        self._listed = False
        loops = plan.reply.repetition_detection
        self._loops = LoopFinder(loops) if loops and loops.max_pattern_size else None
        self._logprob_sum = 0.0
        self.sampled = 0
        self.finished = False

    @property
    def mean_logprob(self) -> float:
        return self._logprob_sum / max(self.sampled, 1)

    def start(self, entries: Entries = (), scores: PromptScores | None = None) -> list[Delta]:
        """The echo, if any. A choice that generates nothing also ends here."""
        self._prompt_scores = scores
        echo = self._reply.echo
        text = self._prompt.text if echo else ""
        if self._prompt.max_tokens:
            return [self._delta(text, entries, ())] if text or entries else []
        self.finished = True
        last = self._delta(text + (self._decoder.flush() if echo else ""), entries, ())
        return [last._replace(finish_reason="length")]

    def heal(self, ids: Sequence[int], pending: bytes) -> None:
        """Before `start`: the model saw these ids, and its first token begins with `pending`."""
        self._prompt_ids, self._pending = ids, pending

    def end(self, reason: Literal["stop", "length"], stop_reason: str | None) -> list[Delta]:
        """Finish without a further token."""
        return self._match(self._flush(), live=True) or self._finish(reason, stop_reason)

    def push(self, token: Token) -> list[Delta]:
        deltas = self._push(token)
        if self._loops and self._loops.push(token.id) and self.sampled >= self._min_tokens:
            return deltas if self.finished else deltas + self.end("stop", "repetition_detected")
        return deltas

    def _push(self, token: Token) -> list[Delta]:
        reply = self._reply
        self.sampled += 1
        self._logprob_sum += token.logprob
        live = self.sampled > self._min_tokens
        data = self._vocabulary.bytes[token.id]
        if self._pending and self.sampled == 1:
            data = data[len(self._pending) :]
        skipped = reply.skip_special_tokens and token.id in self._vocabulary.special

        if token.ends or token.id in self._stop_ids:
            asked = token.id in reply.stop_token_ids
            shown = asked and reply.include_stop_str_in_output and not skipped
            return self._end_on(token, data if shown else b"", token.id if asked else None)
        if skipped and live and (name := data.decode()) in self._stops.strings:
            # A skipped token leaves no text to match, yet a client that names it means it.
            return self._end_on(token, data if reply.include_stop_str_in_output else b"", name)

        decoder = self._decoder
        offset, text = decoder.push(b"" if skipped else data)
        full = self.sampled >= self._prompt.max_tokens
        if not (
            full or self._held or self._tail or decoder.unfinished or self._stops.may_begin(text)
        ):
            # As with most tokens, there is nothing to hold back or to finish.
            self._sent = decoder.length
            return self._send(token, offset, text)
        self._hold(token, offset, text)
        if full:
            text += self._flush()
        if self._stops.strings and (deltas := self._match(text, live=live)):
            return deltas
        return self._finish("length", None) if full else self._release(self._safe())

    def _hold(self, token: Token, offset: int, text: str) -> None:
        self._unsent += text
        self._held.append(_Held(token, offset, self._decoder.length))

    def _flush(self) -> str:
        text = self._decoder.flush()
        self._unsent += text
        return text

    def _match(self, text: str, *, live: bool, after: Sequence[_Held] = ()) -> list[Delta]:
        """Finish the choice if the newest text completes a stop string."""
        self._tail, read, stop = self._stops.scan(self._tail, text, live=live)
        if stop is None:
            return []
        end = self._decoder.length - len(text) + read
        cut = end if self._reply.include_stop_str_in_output else end - len(stop)
        self._unsent = self._unsent[: cut - self._sent]
        removed = list(after)
        while self._held and self._held[-1].start >= cut:
            removed.insert(0, self._held.pop())
        return self._finish("stop", stop, removed)

    def _end_on(self, token: Token, data: bytes, reason: str | int | None) -> list[Delta]:
        """Finish on a token. With `echo` it is always listed: harnesses slice off one entry."""
        if not data:
            text, end = self._flush(), self._decoder.length
            removed = [_Held(token, end, end)]
            if deltas := self._match(text, live=True, after=removed):
                return deltas
            if not self._reply.echo:
                return self._finish("stop", reason, removed)
        self._hold(token, *self._decoder.push(data))
        self._flush()
        return self._finish("stop", reason)

    def _safe(self) -> int | None:
        """The position from which text could still become part of a stop that is removed."""
        if self._reply.include_stop_str_in_output:
            return None
        unfinished = self._decoder.unfinished
        if self._tail or (unfinished and self._stops.could_start_with(unfinished)):
            return self._decoder.length - len(self._tail)
        return None

    def _release(self, safe: int | None) -> list[Delta]:
        """Send the held tokens that lie before `safe`."""
        deltas = []
        held = self._held
        while held and (safe is None or held[0].start < safe >= held[0].end):
            token, start, end = held.popleft()
            deltas += self._send(token, start, self._take(end))
        return deltas

    def _send(self, token: Token, offset: int, text: str) -> list[Delta]:
        if self._listing:
            return [self._delta(text, (self._entry(token, offset),), (token.id,), (token.logprob,))]
        self._silent.append(token.id)
        if not text:
            return []
        ids, self._silent = self._silent, []
        return [self._delta(text, (), tuple(ids))]

    def _entry(self, token: Token, offset: int) -> Entry:
        if not self._pending or self._listed:
            return Entry(token.id, offset, token.logprob, token.top)
        self._listed = True
        table, pending = self._vocabulary.bytes, self._pending
        # Other alternatives would contradict the prompt, or add nothing to it.
        top = [e for e in token.top if table[e[0]].startswith(pending) and table[e[0]] != pending]
        return Entry(token.id, offset, token.logprob, top, len(pending))

    def _take(self, end: int) -> str:
        size = end - self._sent
        text, self._unsent, self._sent = self._unsent[:size], self._unsent[size:], end
        return text

    def _finish(
        self,
        reason: Literal["stop", "length"],
        stop_reason: str | int | None,
        removed: Sequence[_Held] = (),
    ) -> list[Delta]:
        self.finished = True
        deltas = self._release(None) or [self._delta("", (), ())]
        last = deltas.pop()
        ending = last._replace(
            text=last.text + self._unsent,
            token_ids=(*last.token_ids, *self._silent, *(each.token.id for each in removed)),
            sampled_logprobs=(*last.sampled_logprobs, *(each.token.logprob for each in removed)),
            finish_reason=reason,
            stop_reason=stop_reason,
        )
        if self._listing and self._reply.vllm_replies:
            entries = [self._entry(token, start) for token, start, _ in removed]
            ending = ending._replace(entries=(*ending.entries, *entries))
        return [*deltas, ending]

    def _delta(
        self, text: str, entries: Entries, ids: Sequence[int], logprobs: Sequence[float] = ()
    ) -> Delta:
        delta = Delta(self._index, self.seed, text, entries, ids, None, None, None, logprobs)
        if self._prompt_ids is None:
            return delta
        prompt_ids, self._prompt_ids = self._prompt_ids, None
        return delta._replace(prompt_ids=prompt_ids, prompt_scores=self._prompt_scores)
