"""What each release offered its users, one JSON file for each, and the code that describes and compares those.

To add a release, run `python -m tests.released` on the commit that is released, and commit the file that it writes.
The file of an earlier release is never written again.

A surface maps the name of each public thing to a description with up to two lists. `takes` is its parameters, written
as in a Python signature. `has` is everything else that must stay, such as its attributes, outputs or labels.
"""
