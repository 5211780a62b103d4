"""`snug eval`.

command.py      the command, with its arguments.py, and the table.py that it prints
evaluation.py   runs one engine for each row
settings.py     the rows: what each engine is to serve
inputs.py       what every engine is given: samples of the data, and the prompts of recall.py and tool_calls.py
preparation.py  makes those inputs, or takes them from the file of reference.py
session.py      one engine's outputs
measures.py     compares them with the reference's
gate.py         holds the results to the thresholds
"""
