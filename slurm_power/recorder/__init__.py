"""The recorder: it keeps the history, answers queries about it, and sends notifications.

`daemon` is the loop. In each cycle `storage` stores what agents and daemons have sent and deletes old rows, `queries`
answers people (with `job_report` and `status/`), and `sacct_comments` writes ended jobs' summaries to Slurm's
accounting. `notify/` sends the webhooks. `client` is the asking side, and the pager is a second daemon that raises the
alarm when the recorder is gone.
"""
