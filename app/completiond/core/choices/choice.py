"""One choice: sampled tokens go in, and deltas with text, offsets and stops come out."""

from collections import deque
from collections.abc import Sequence
from itertools import accumulate, islice, repeat
from typing import NamedTuple

from completiond.core.choices.events import (
    Delta,
    Entry,
    FinishReason,
    PromptScores,
    Token,
    WeightSpan,
)
from completiond.core.choices.repetition import LoopFinder
from completiond.core.choices.text import ChoiceText, Mark
from completiond.core.planning.plan import Plan, Prompt
from completiond.core.tokens.vocabulary import Vocabulary


class _Held(NamedTuple):
    token: Token
    start: int
    end: int


class _Undo(NamedTuple):
    """What a ban needs in order to take a held token back."""

    reach: int
    """Where the token's text ends, with any character that it has begun."""
    text: Mark
    sampled: int
    logprob_sum: float
    loop_runs: dict[int, int]


class Choice:
    """How an engine groups the tokens changes neither a stream's deltas nor their fold.

    Between calls, until the choice has finished:

    - `_held` has the unreleased tokens in order, and their text is the unsent text. A token is held
      while a stop could remove it or a ban take it back, so nothing sent is ever retracted.
    - `_undo` has an entry for each of the last held tokens that a ban could take back.
    - Each sampled id is in exactly one of a sent delta, `_held` and `_silent`.
    """

    def __init__(
        self, plan: Plan, prompt: Prompt, vocabulary: Vocabulary, index: int, seed: int | None
    ) -> None:
        self._reply = plan.reply
        self._min_tokens = plan.sampling.min_tokens
        self._max_tokens = prompt.max_tokens
        self._stops = plan.stops
        self._stop_ids = plan.sampling.stop_ids
        self._has_bans = bool(plan.bans.strings)
        self._prompt = prompt
        self._vocabulary = vocabulary
        self.index = index
        self.seed = seed
        self._listing = plan.reply.logprobs is not None

        self._text = ChoiceText(plan, prompt)
        self._held: deque[_Held] = deque()
        self._undo: deque[_Undo] = deque()
        self._before: _Undo
        """With bans, the state before the newest token."""
        self._silent: list[int] = []  # Released ids that had no text to make a chunk of.
        self._prompt_ids: Sequence[int] | None = prompt.ids
        self._prompt_scores: PromptScores | None = None
        self._echo: str | None = None
        self._lists_prompt = plan.lists_prompts
        self._pending = b""
        self._listed = False
        loops = plan.reply.repetition_detection
        self._loops = LoopFinder(loops) if loops and loops.max_pattern_size else None
        self._watches_all = bool(self._has_bans or self._loops)
        self._logprob_sum = 0.0
        self._repeated: Sequence[float] = ()
        self._versions: list[tuple[str, int]] = []
        self.sampled = 0
        """A ban lowers it by the tokens that it takes back."""
        self.finished = False

    @property
    def mean_logprob(self) -> float:
        """Tokens that repeat a healed prompt count, so that all candidates cover its bytes."""
        count = self.sampled + len(self._repeated)
        return (self._logprob_sum + sum(self._repeated)) / max(count, 1)

    def start(self, scores: PromptScores | None = None) -> list[Delta]:
        """The echo, if any. A choice that generates nothing also ends here."""
        self._prompt_scores = scores
        echo = self._reply.echo
        text = self._prompt.text if echo else ""
        if self._prompt.max_tokens:
            self._echo = text if text or (self._lists_prompt and scores) else None
            # The ids of a healed prompt are known only once its first token is released.
            return [] if self._prompt.healing else self._send_echo()
        self.finished = True
        last = self._delta(text + (self._text.flush() if echo else ""), (), ())
        return [last._replace(finish_reason="length")]

    def heal(
        self, ids: Sequence[int], pending: bytes, repeated: Sequence[float], max_tokens: int
    ) -> None:
        """Before a first token: the model saw these ids, and that token begins with `pending`.

        `repeated` has the logprobs of the last ids, which spell the prompt's end.
        """
        self._prompt_ids, self._pending, self._repeated = ids, pending, repeated
        self._max_tokens = max_tokens

    def end(self, stop_reason: str | None, reason: FinishReason = "stop") -> list[Delta]:
        """Finish without a further token, unless a ban takes back some that were held."""
        deltas = self._match(self._text.flush(), live=True)
        return self._finish(reason, stop_reason) if deltas is None else deltas

    def note_weights(self, version: str) -> None:
        """The next tokens were sampled by these."""
        versions = self._versions
        while versions and versions[-1][1] >= self.sampled:  # A ban may have taken tokens back.
            versions.pop()
        if not versions or versions[-1][0] != version:
            versions.append((version, self.sampled))

    def could_end(self, ids: list[int]) -> bool:
        """Whether these tokens might end the choice or set it back, whatever came before them."""
        if self._watches_all or not self._stop_ids.isdisjoint(ids):
            return True
        table, stops = self._vocabulary.bytes, self._stops
        return bool(stops.strings) and any(stops.may_end(table[token]) for token in ids)

    def extend(self, tokens: Sequence[Token]) -> list[Delta]:
        """Take tokens until the choice has finished."""
        deltas, at = [], 0
        while at < len(tokens) and not self.finished:
            if texts := self._plain_texts(tokens, at):
                send = self._stream_plain if self._reply.stream else self._send_plain
                deltas += send(tokens[at : at + len(texts)], texts)
            else:
                deltas += self.push(tokens[at])
            at += len(texts) or 1
        return deltas

    def _plain_texts(self, tokens: Sequence[Token], at: int) -> list[str]:
        """Those of the next tokens that, like most, have nothing to be held back for or to end."""
        texts: list[str] = []
        if self._watches_all or self._held or self._silent or not self._text.is_settled:
            return texts
        # The first token's delta has the prompt's ids, and the last one's the ending.
        room = self._max_tokens - self.sampled - 1 if self.sampled else 0
        table, stop_ids, stops = self._vocabulary.plain, self._stop_ids, self._stops
        for token, _, _, ends in islice(tokens, at, at + room):
            text = table[token]
            if not text or ends or token in stop_ids or (stops.strings and stops.may_begin(text)):
                break
            texts.append(text)
        return texts

    def _send_plain(self, tokens: Sequence[Token], texts: list[str]) -> list[Delta]:
        """As one delta."""
        ids, logprobs, tops, _ = zip(*tokens, strict=True)
        offsets = list(accumulate(map(len, texts), initial=self._text.sent))
        self._text.skip_to(offsets[-1])
        self.sampled += len(ids)
        self._logprob_sum = sum(logprobs, self._logprob_sum)
        entries: list[Entry] = []
        if self._listing:
            entries += map(Entry._make, zip(ids, offsets, logprobs, tops, repeat(0)))
        else:
            logprobs = ()
        text = "".join(texts)
        return [Delta(self.index, self.seed, text, entries, ids, None, None, None, logprobs)]

    def _stream_plain(self, tokens: Sequence[Token], texts: list[str]) -> list[Delta]:
        """As a delta each. A stream's tokens come one or a few at a time."""
        index, seed, offset, deltas = self.index, self.seed, self._text.sent, []
        for at, text in enumerate(texts):
            token, logprob, top, _ = tokens[at]
            self._logprob_sum += logprob
            if self._listing:
                entries = (Entry(token, offset, logprob, top),)
                delta = Delta(index, seed, text, entries, (token,), None, None, None, (logprob,))
            else:
                delta = Delta(index, seed, text, (), (token,))
            deltas.append(delta)
            offset += len(text)
        self._text.skip_to(offset)
        self.sampled += len(texts)
        return deltas

    def push(self, token: Token) -> list[Delta]:
        if self._has_bans:
            runs = self._loops.runs if self._loops else {}
            self._before = _Undo(0, self._text.mark(), self.sampled, self._logprob_sum, runs)
        looped = self._loops and self._loops.push(token.id)
        count = self.sampled + 1
        deltas = self._push(token)
        if looped and self.sampled == count >= self._min_tokens and not self.finished:
            return deltas + self.end("repetition_detected")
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

        text = self._text
        offset, new = text.push(b"" if skipped else data)
        full = self.sampled >= self._max_tokens
        self._hold(token, offset)
        if full:
            new += text.flush()
        if (deltas := self._match(new, live=live)) is not None:
            return deltas
        if full:
            return self._finish("length", None)
        if self._has_bans:
            self._take_back_ban(final=False)
        return self._release()

    def _hold(self, token: Token, offset: int) -> None:
        decoder = self._text.decoder
        self._held.append(_Held(token, offset, decoder.length))
        if self._has_bans:
            reach = decoder.length + 1 if decoder.unfinished else decoder.length
            self._undo.append(self._before._replace(reach=reach))

    def _match(self, new: str, *, live: bool, after: Sequence[_Held] = ()) -> list[Delta] | None:
        """Finish the choice if the newest text completes a stop string, or else return None."""
        if not (found := self._text.cut_at_stop(new, live=live)):
            return None
        cut, stop = found
        return self._finish("stop", stop, after, cut)

    def _end_on(self, token: Token, data: bytes, reason: str | int | None) -> list[Delta]:
        """Finish on a token. With `echo` it is always listed: harnesses slice off one entry."""
        text = self._text
        if not data:
            new, end = text.flush(), text.decoder.length
            removed = [_Held(token, end, end)]
            if (deltas := self._match(new, live=True, after=removed)) is not None:
                return deltas
            if not self._reply.echo:
                return self._finish("stop", reason, removed)
        self._hold(token, text.push(data)[0])
        text.flush()
        return self._finish("stop", reason)

    def _take_back_ban(self, *, final: bool) -> bool:
        """Go back to the token in which a ban begins, or as far as is still possible."""
        start, found = self._text.find_ban(final=final)
        undo, earliest = self._undo, None
        while found and undo and undo[-1].reach > start:
            earliest = undo.pop()
            self._held.pop()
        if earliest:
            self._text.rewind(earliest.text)
            self.sampled, self._logprob_sum = earliest.sampled, earliest.logprob_sum
            if self._loops:
                self._loops.rewind(earliest.sampled, earliest.loop_runs)
        while not found and undo and undo[0].reach <= start:
            undo.popleft()
        return earliest is not None

    def _release(self) -> list[Delta]:
        """Send the held tokens that no ban can take back, and no stop can then remove."""
        text, held, undo = self._text, self._held, self._undo
        safe = text.stop_could_start(undo[0].text if undo else text.mark())
        deltas = []
        while len(held) > len(undo):
            token, start, end = held[0]
            if safe is not None and (start >= safe or end > safe):
                break
            held.popleft()
            deltas += self._send_echo() + self._send(token, start, text.take(end))
        return deltas

    def _send_echo(self) -> list[Delta]:
        echo, self._echo = self._echo, None
        return [] if echo is None else [self._delta(echo, (), ())]

    def _send(self, token: Token, offset: int, text: str) -> list[Delta]:
        if self._listing:
            return [self._delta(text, (self._entry(token, offset),), (token.id,), (token.logprob,))]
        self._silent.append(token.id)
        if not text:
            return []
        ids, self._silent = self._silent, []
        return [self._delta(text, (), tuple(ids))]

    def _entry(self, token: Token, offset: int) -> Entry:
        healed, self._listed = 0 if self._listed else len(self._pending), True
        return Entry(token.id, offset, token.logprob, token.top, healed)

    def _finish(
        self,
        reason: FinishReason,
        stop_reason: str | int | None,
        after: Sequence[_Held] = (),
        cut: int | None = None,
    ) -> list[Delta]:
        """The tokens from `cut` on, and those `after` the held ones, have left no text."""
        if self._has_bans and self._take_back_ban(final=True):
            return []
        self.finished = True
        held, removed = self._held, list(after)
        while cut is not None and held and held[-1].start >= cut:
            removed.insert(0, held.pop())
        echo, deltas = self._send_echo(), []
        for token, start, end in held:
            deltas += self._send(token, start, self._text.take(end))
        deltas = deltas or [self._delta("", (), ())]
        last = deltas.pop()
        ending = last._replace(
            text=last.text + self._text.unsent,
            token_ids=(*last.token_ids, *self._silent, *(each.token.id for each in removed)),
            sampled_logprobs=(*last.sampled_logprobs, *(each.token.logprob for each in removed)),
            finish_reason=reason,
            stop_reason=stop_reason,
            weight_versions=self._weight_spans(),
        )
        if self._listing and self._reply.lists_stops:
            entries = [self._entry(token, start) for token, start, _ in removed]
            ending = ending._replace(entries=(*ending.entries, *entries))
        return [*echo, *deltas, ending]

    def _weight_spans(self) -> list[WeightSpan]:
        begun = [each for each in self._versions if each[1] < self.sampled]
        ends = [start for _, start in begun[1:]] + [self.sampled]
        return [WeightSpan(*each, end) for each, end in zip(begun, ends, strict=False)]

    def _delta(
        self,
        text: str,
        entries: Sequence[Entry],
        ids: Sequence[int],
        logprobs: Sequence[float] = (),
    ) -> Delta:
        delta = Delta(self.index, self.seed, text, entries, ids, None, None, None, logprobs)
        if self._prompt_ids is None:
            return delta
        prompt_ids, self._prompt_ids = self._prompt_ids, None
        return delta._replace(prompt_ids=prompt_ids, prompt_scores=self._prompt_scores)
