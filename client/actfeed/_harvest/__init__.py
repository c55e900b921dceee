"""Harvesting: a model and a corpus become a store.

`corpus` reads documents, `tokens` fixes their sequences and rows, `hooks` captures one forward
pass, `axes` finds which of its values belong to which input, `batchers` and `samples` run it,
and `job` hands them to the writer.
"""
