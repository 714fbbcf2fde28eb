"""Carries a loop's counts and its run's cap past a final reply, and past a summary.

No ID links such a request to what came before, so it begins a loop, and outside a block a run, of its own. Those then
take over from the earlier ones, which stay as they were. A program that goes on from one reply in many ways therefore
adds nothing up.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ..formats import follow_up
from ..formats.encoding import Json, as_text
from ..formats.follow_up import BLANK, Sequel
from ..formats.reply import Reply
from ..formats.request import Request
from ..ledger.holds import spend
from ..ledger.units import TOKENS, USD
from ..runs import rules
from ..runs.endings import Ending, Exchanges, Unfinished
from ..runs.links import Links
from ..runs.state import Loop, RunState
from ..runs.tracker import tracker
from . import rounds, runs

if TYPE_CHECKING:
    from .turn import Turn

_MOST_SUMMARIES = 3
_MOST_REMEMBERED = 4000


def take_over(turn: Turn, body: Json, request: Request) -> None:
    """For a request that answers no round."""
    loop, transcript, thread = turn.loop, turn.prompt.transcript, request.thread or {}
    if previous := as_text(thread.get("previous_message_id")):
        readings = [follow_up.on_thread(previous, transcript)]
    else:
        readings = follow_up.sequels(request.messages, transcript)
    loop.exchanges = Exchanges(_last_block(turn), (readings[0].said, len(request.messages)) if readings else None)
    for sequel in readings:
        if (ending := _ending_before(turn, sequel)) is not None:
            turn.follows = ending
            _follow_up(turn, ending, sequel)
            break
    else:
        known = (hash((sequel.history, sequel.said)) for sequel in readings)
        _carry_known(turn, chain(known, follow_up.earlier_replies(request.messages, transcript)))
    if not loop.turns and (unfinished := _links(turn).unfinished.get(_place(turn))) and unfinished.summaries:
        _resume_from_summary(turn, unfinished, body)


def note_reply(turn: Turn, request: Request, reply: Reply) -> None:
    """Remember what a later request could go on from."""
    round = turn.asks
    if round is not None and round.calls and turn.loop.streaks.recent:
        unfinished = Unfinished(turn.loop, turn.prompt.head.toolset.names, turn.prompt.length, bool(turn.tail.words))
        tracker.remember(_links(turn).unfinished, _place(turn), unfinished, _MOST_REMEMBERED)
    if round is None or reply.stop_reason == "max_tokens":
        text = follow_up.text_of(reply)  # a reply that we cannot read is followed as a blank one
        _remember(turn, _final_ending(turn, request, reply, text))
        if text and round is None:
            _note_summary(turn, text)
    elif round.calls and not rounds.is_form(round):  # some programs write calls and results into the history as text
        keys, calls = [(turn.origin.run, turn.origin.caller, BLANK)], hash(tuple([c.signature for c in round.calls]))
        _remember(turn, Ending(keys, turn.loop, time.time_ns(), calls, (_last_block(turn),), turn.opening, round=round))


def _final_ending(turn: Turn, request: Request, reply: Reply, text: str) -> Ending:
    origin = turn.origin
    asked: tuple[int, ...] = ()
    if request.thread is not None:
        said, history = hash(reply.id), 0
    else:
        said, history = follow_up.mark(text), turn.prompt.transcript.digest
        asked = _last_block(turn), turn.loop.exchanges.asked
    if not turn.run.is_block:
        with tracker.lock:
            spent, key, usd = tracker.links.spent, hash((history, said)), turn.run.used[USD]
            spent[key] = min(usd, spent.get(key, usd))  # strangers' conversations can be the same so far
    keys = [(origin.run, history, said), (origin.run, origin.caller, said)]
    cut_tool = reply.uses[-1].name if reply.ends_in_tool_use else None
    return Ending(keys, turn.loop, time.time_ns(), hash(text), asked, turn.opening, history, cut_tool)


def _remember(turn: Turn, ending: Ending) -> None:
    turn.ending, endings = ending, _links(turn).endings
    with tracker.lock:
        for key in ending.keys:
            endings[key] = ending
            endings.move_to_end(key)
        while len(endings) > _MOST_REMEMBERED:
            endings.popitem(last=False)


def _note_summary(turn: Turn, text: str) -> None:
    """A reply in plain text either finishes the caller's loop, or may be a summary of it."""
    table = _links(turn).unfinished
    if not table or (unfinished := table.get(_place(turn))) is None:
        return
    may_ask_for_summary = turn.tail.words and not unfinished.had_words
    if unfinished.loop is turn.loop and not may_ask_for_summary:
        with tracker.lock:
            table.pop(_place(turn), None)
    else:
        unfinished.summaries = (follow_up.samples_of(text), *unfinished.summaries)[:_MOST_SUMMARIES]
        unfinished.summarised_by = turn.run


def note_end(turn: Turn, now: int, is_cut: bool) -> None:
    """The program has its reply only now. A follow-up that got none may be sent again."""
    if turn.ending is not None:
        turn.ending.at = now
    if is_cut and turn.answers is not None and turn.answers.streaks is not None:
        turn.answers.turns = turn.loop.turns  # so that sending it again and again runs out of turns
    if turn.follows is not None and is_cut:
        turn.follows.tried = turn.loop
    elif turn.follows is not None:
        with tracker.lock:
            endings = _links(turn).endings
            for key in turn.follows.keys:
                if endings.get(key) is turn.follows:
                    del endings[key]


def _ending_before(turn: Turn, sequel: Sequel) -> Ending | None:
    """By the whole history; or, where the program trims that, the caller's last with this reply."""
    origin, endings = turn.origin, _links(turn).endings
    with tracker.lock:
        own = endings.get((origin.run, origin.caller, sequel.said))
        if own is not None and own.round is None and own.history == sequel.history:
            return own
        if (anyones := endings.get((origin.run, sequel.history, sequel.said))) is not None:
            return anyones
    return own if own is not None and _is_no_coincidence(turn, own, sequel) else None


def _is_no_coincidence(turn: Turn, ending: Ending, sequel: Sequel) -> bool:
    """The last reply may just equal one that every prompt has, as an example's label."""
    if ending.round is not None:
        return sequel.has_reply and sequel.prior in ending.asked and not ending.round.answered
    if turn.opening != ending.opening and hash((sequel.history, sequel.said)) in tracker.links.spent:
        return False  # it is another conversation that we know
    if sequel.prior in ending.asked:
        return True
    has_moved_on = turn.loop.exchanges.shape != ending.loop.exchanges.shape
    return sequel.said != BLANK and turn.opening == ending.opening and has_moved_on


def _follow_up(turn: Turn, ending: Ending, sequel: Sequel) -> None:
    loop, before = turn.loop, ending.loop
    sender = hash((turn.origin.run or turn.origin.caller, sequel.first_words))
    loop.exchanges = loop.exchanges.after(before.exchanges, ending.reply, sequel.words, sender)
    if (tried := ending.tried) is not None and tried.exchanges.sender == sender:
        if tried.halt is not None or tried.run.halt is not None:  # a stop sticks
            loop.take_counts(tried)
            _keep_totals(turn, tried)
            return
        carry(turn.run, tried.run.used[USD])
    if sequel.words in before.exchanges.words:
        _nudge(turn, ending, sequel.words)
    if ending.round is not None:
        _keep_totals(turn, before)
    elif not turn.run.is_block:
        turn.run.earlier_notes = before.run.notes
        if ending.history != sequel.history or not _carry_known(turn, [hash((sequel.history, sequel.said))]):
            carry(turn.run, before.run.used[USD])
    if ending.round is None:  # else this may be a sub-agent that has been handed the history
        _let_go(turn, before)


def _nudge(turn: Turn, ending: Ending, words: int) -> None:
    """The same words again. The loop goes on with its counts, less what the pause excuses of the last exchange."""
    loop, before, pause = turn.loop, ending.loop, (turn.started_at - ending.at) / 1e9
    if ending.round is not None:  # the words are its results, and the pause is its tools' time
        loop.take_counts(before)
        loop.streaks = rules.after_follow_up(before.streaks, ending.reply, words, None, pause)
        return
    share = rules.excused_share(pause, ending.reply in before.exchanges.replies)
    if share >= 1:
        return
    whole, part = divmod(before.exchanges.excused + share * (before.turns - before.exchanges.turns), 1)
    loop.take_counts(before)
    loop.turns -= int(whole)
    loop.exchanges = replace(loop.exchanges, turns=loop.turns, excused=part)
    streaks = replace(before.streaks, repeats=max(0, before.streaks.repeats - whole))
    loop.streaks = rules.after_follow_up(streaks, ending.reply, words, ending.cut_tool, 0)


def _resume_from_summary(turn: Turn, unfinished: Unfinished, body: Json) -> None:
    before, follows = unfinished.loop, turn.follows
    if turn.prompt.head.toolset.names != unfinished.tools:
        return
    is_shorter = turn.prompt.length < max(unfinished.length, 4)
    if not is_shorter or (follows and follows.loop is before) or not follow_up.quotes_any(body, unfinished.summaries):
        unfinished.summaries = ()
        return
    turn.loop.take_counts(before)
    if (summariser := unfinished.summarised_by) is not None and summariser not in (before.run, turn.run):
        spend([before.run], (0, 0), unseen=summariser.spent)
    _keep_totals(turn, before)
    unfinished.loop, unfinished.summarised_by = turn.loop, None  # in case this request is sent again
    _let_go(turn, before)


def _carry_known(turn: Turn, replies: Iterable[int]) -> bool:
    """Start from what the conversation had cost at the first of these replies that we know."""
    spent = tracker.links.spent
    for key in replies if spent and not turn.run.is_block else ():
        with tracker.lock:
            usd = spent.get(key)
        if usd is not None:
            carry(turn.run, usd)
            return True
    return False


def carry(run: RunState, usd: int, tokens: int = 0) -> None:
    """They count against a new run's caps, and are no part of its cost: an earlier run has reported them."""
    if not run.is_block and not run.turns:
        used = run.used
        spend([run], (0, 0), unseen=(max(0, usd - used[USD]), max(0, tokens - used[TOKENS])))
        run.is_continued = True


def _keep_totals(turn: Turn, before: Loop) -> None:
    """For a loop that has had no final reply, and goes on in a new run."""
    run, earlier = turn.run, before.run
    if run is earlier or run.is_block or run.turns:
        return
    carry(run, *earlier.used)
    run.earlier_tool_calls = earlier.earlier_tool_calls + earlier.tool_calls
    run.clock_at_start, run.halt, run.earlier_notes = earlier.clock_at_start, earlier.halt, earlier.notes


def _let_go(turn: Turn, before: Loop) -> None:
    """The calls that it left open have been dropped from the history."""
    if before.last_round is not None:
        rounds.abandon(turn.setup, before.last_round)
    if before.run in tracker.idle_runs and not before.run.open_rounds:
        runs.end(turn.setup, before.run)


def _links(turn: Turn) -> Links:
    return turn.origin.run.links if turn.origin.run else tracker.links


def _place(turn: Turn) -> tuple[object, ...]:
    return turn.origin.caller, turn.origin.run, turn.origin.call


def _last_block(turn: Turn) -> int:
    blocks = turn.prompt.transcript.blocks
    return blocks[-1].digest if blocks else 0
