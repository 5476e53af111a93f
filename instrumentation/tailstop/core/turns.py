"""Where a turn begins. A turn is the part of a run from one message of a person to the next."""

from msgspec import Struct

from tailstop.core.events import Event, Step, ToolCall


class Turns(Struct, array_like=True, gc=False):
    """Is shown a run's events in order.

    A user message begins a turn when it follows a reply that asked for no tool, in a run that uses tools. So an agent
    that gets its results as user messages has one turn. Only the outermost agents talk to the person.
    """

    number: int = 1
    depth: int | None = None  # of the outermost agent that has made a step
    user_message: int = 0  # of that agent's latest step
    answered: bool = False  # its latest reply asked for no tool
    uses_tools: bool = False
    ran_on: bool = False  # that reply followed another such, with no message between
    start: tuple[int, ...] = ()  # nanodollars, tokens, steps and tool calls before this turn, as the meter notes them

    @property
    def is_over(self) -> bool:
        """Whether the next step can be expected to begin a turn."""
        return self.answered and self.uses_tools and not self.ran_on

    def end(self) -> None:
        """The turn was cut short, so the next user message begins another."""
        self.answered, self.uses_tools, self.ran_on = True, True, False

    def begins(self, event: Event) -> bool:
        """Takes in the event, and says whether it is the first step of a turn after the first."""
        outermost = self.depth is None or event.depth <= self.depth
        if isinstance(event, ToolCall):
            self.uses_tools, self.answered = True, self.answered and not outermost
        if not (outermost and isinstance(event, Step)):
            return False
        if event.tools_asked:
            self.uses_tools = True
        # Some sources repeat the latest message on each step, so an unchanged one has not been sent again.
        spoken = event.user_message not in (0, self.user_message)
        begins = self.depth is not None and (event.new_turn or (spoken and self.answered and self.uses_tools))
        self.ran_on = self.answered and not begins
        self.number += begins
        self.depth, self.user_message = event.depth, event.user_message
        self.answered = not (event.tools_asked or event.failed or event.compaction)
        return begins
