"""The read-only web page.

`listen` opens the socket, and `app` serves browsers on it. `page_data` polls the recorder and shapes its data.
The modules in `static/` draw the page.
"""
