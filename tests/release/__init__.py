"""What programs written against the release, commit 8bbe1a1, can count on.

`tests/data/release/` holds that commit's answers. To pin another call, add it to `calls.py`, copy
this folder into a built checkout of that commit, and run `python -m tests.release` there.
"""
