"""The history of events, job usage and power draw.

Agents and daemons create `records`, which wait in a `spool` on disk until the recorder confirms them. The recorder
writes them to the SQLite `store`. `period` reads the store in pages for reports, and `backup` copies it. `alerts` gives
each kind of event its severity. dimmerd's minutes have a packed format and a table of their own.
"""
