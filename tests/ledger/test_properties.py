"""Any order of calls, retries, deaths, kills and resumes keeps the books right and the ceilings whole."""

from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from tailstop.core.events import Step
from tailstop.ledger import Admit, Admitted, BudgetUse, CallCost, Ceilings, GetRuns, Kill, Resume, Settle, Start
from tailstop.ledger.holds import Renew
from tests.ledger.world import World, numbers, run, usd

CEILINGS = {"outer": 1.0, "inner": 0.4, "other": 2.0}
TEAM = 2.5

costs = st.builds(
    CallCost,
    input_nanos=st.integers(0, usd(0.3)),
    output_rate=st.sampled_from([0, 333.3, 10_000, 75_000]),
    output_limit=st.none() | st.integers(1, 60_000),
    output_most=st.sampled_from([0, 4096, 128_000]),
    choices=st.integers(1, 2),
    can_limit=st.booleans(),
)


class Books(RuleBasedStateMachine):
    def __init__(self, world):
        super().__init__()
        # Straight to the backend, since the ledger's own thread would renew the holds that are meant to lapse.
        self.world, self.do, self.team = world, world.ledger.backend.apply, str(next(numbers))
        self.ids = {name: f"{name}{self.team}" for name in CEILINGS}
        self.ceilings, self.billed = dict(CEILINGS), dict.fromkeys(CEILINGS, 0)
        self.steps, self.open, self.settled = dict.fromkeys(CEILINGS, 0), {}, []
        self.do(Start(self.info("outer")))

    def info(self, name):
        parent = self.ids["outer"] if name == "inner" else None
        return run(self.ids[name], labels={"team": self.team}, parent_id=parent, max_usd=CEILINGS[name])

    def states(self):
        found = self.do(GetRuns(list(self.ids.values())))
        return {name: found[id] for name, id in self.ids.items() if id in found}

    def payers(self, name):
        return [name, "outer"] if name == "inner" else [name]

    @rule(name=st.sampled_from(list(CEILINGS)), cost=costs, twice=st.booleans())
    def admit(self, name, cost, twice):
        killed = any(state.kill for payer, state in self.states().items() if payer in self.payers(name))
        admit = Admit(self.info(name), str(next(numbers)), cost)
        answer = self.do(admit)
        if isinstance(answer, Admitted):
            assert not killed
            assert not twice or self.do(admit) == answer
            output = answer.output_limit or (cost.output_most and (cost.output_limit or cost.output_most))
            assert answer.held.nanos >= cost.input_nanos + output * cost.choices * cost.output_rate
            self.open[admit.call_id] = name, answer.held.nanos
            for payer in self.payers(name):
                self.steps[payer] += 1

    @precondition(lambda self: self.open)
    @rule(choice=st.integers(0, 99), share=st.sampled_from([0, 0.1, 0.9, 1]))
    def settle(self, choice, share):
        call_id = list(self.open)[choice % len(self.open)]
        name, held = self.open.pop(call_id)
        self.settled.append(Settle(self.ids[name], call_id, Step(0, 0, cost_nanos=int(held * share), tools_asked=1)))
        self.do(self.settled[-1])
        for payer in self.payers(name):
            self.billed[payer] += int(held * share)

    @precondition(lambda self: self.settled)
    @rule()
    def settle_again(self):
        self.do(self.settled[-1])

    @rule(seconds=st.sampled_from([1, 15, 30]), renew=st.booleans())
    def time_passes(self, seconds, renew):
        self.world.pass_time(seconds)
        for call_id, (name, _) in self.open.items() if renew else ():
            self.do(Renew(self.ids[name], [call_id]))

    @rule(name=st.sampled_from(list(CEILINGS)))
    def kill_or_resume(self, name):
        if (state := self.states().get(name)) and state.kill:
            self.ceilings[name] += 0.25
            self.do(Resume(state.id, by="ana", ceilings=Ceilings(max_usd=self.ceilings[name])))
        elif state:
            self.do(Kill(state.id))

    @invariant()
    def books_match_and_no_ceiling_is_passed(self):
        owed = dict(self.billed)
        for name, held in self.open.values():
            for payer in self.payers(name):
                owed[payer] += held
        for name, state in self.states().items():
            assert state.spent.nanos + state.held.nanos == owed[name] <= usd(self.ceilings[name])
            assert state.spent.steps == self.steps[name]
        for use in self.do(BudgetUse()):
            if use.value == self.team:
                assert usd(use.cost_usd + use.held_usd) == owed["outer"] + owed["other"] <= usd(TEAM)


@pytest.mark.parametrize(("kind", "examples"), [("sqlite", 60), ("postgres", 10)])
def test_the_books_stay_right(kind, examples, home, request):
    address = request.getfixturevalue("postgres").new_database() if kind == "postgres" else None
    with closing(World(home, address)) as world:
        world.configure(f"budgets: [{{name: team, per: team, max_usd: {TEAM}}}]")
        options = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
        run_state_machine_as_test(
            lambda: Books(world), settings=settings(max_examples=examples, stateful_step_count=40, **options)
        )
