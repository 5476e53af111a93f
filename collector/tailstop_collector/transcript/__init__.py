"""A run, arranged for reading. `outline` has its shape, and `rows` adds the text of the few steps that are shown."""
