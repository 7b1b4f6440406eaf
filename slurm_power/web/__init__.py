"""The read-only web page.

`listen` opens the socket, and `app` serves browsers on it. `page_data` polls the recorder, with a `cache` for what
viewers request, and shapes the data with `timelines` and `recent_samples`. The modules in `static/` draw the page.
"""
