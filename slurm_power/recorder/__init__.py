"""The recorder: it keeps the history, answers queries about it, and sends notifications.

`daemon` is the loop. In each cycle `ingest` stores what agents and daemons have sent, `queries` answers people (with
`job_report` and `status/`), `sacct_comments` writes ended jobs' summaries to Slurm's accounting, and `retention`
deletes old rows. `notify/` sends the webhooks. `client` is the asking side, and
`pager` is a second daemon that raises the alarm when the recorder is gone.
"""
