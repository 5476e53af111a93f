"""From a request's body to stored and judged runs.

`pipeline` takes a request and has `reader` turn it into records.
`run_writer` owns the one thread that changes the store. It assigns the records to runs, and commits them and their
runs' rows as one `changeset`. `upkeep` and `erase` make their changes through the same writer.
"""
