"""What dmesg, the journal and syslog put before the kernel's own text.

Users can get their text into the kernel's lines (a file's name in a segfault or an audit record) and into syslog.
So a driver's tag counts only straight after this prefix, and no part of the prefix may match free text.
"""

import re

_KMSG = r"\d++,\d++,\d++,[^;\s]{1,80}+;"
# Uptime, dmesg -T in any language, -H, -d, and a caller's id. "[Hardware Error]" is none of them.
_STAMP = r"\[[^][]{1,60}+(?<=[\d>])\] *+"
_DATE = (
    r"(?:(?:\w{3} )?\d{4}-\d\d-\d\d[T ]\d\d:[\d:.,+Z-]++(?: [A-Z]{3,5}(?= \S+ kernel: )| [+-]\d++)?"
    r"|[^\W\d]{3,5}+\.? ++\d\d?+ (?:\d{4} )?\d\d:[\d:.]++"
    # journalctl names the month in its user's language, which may take digits, marks and several words.
    r"|[^][:;<>=]{1,30}? \d\d?+ \d\d:[\d:.]++(?= (?:\S++ )?kernel: )"
    r"|\d{9,10}+\.\d++)\s++"
)
_LEVEL = r"(?:kern|user|daemon) *+: ?[a-z]++ *+: "
_HOST = r"[\w.-]{1,255}+"
# What pdsh, clush, grep -H and grep -n add. Syslog never starts a line with its sender, so a time must follow.
_LABEL = rf"(?P<label>[\w./-]{{1,255}}+):(?:\d++:)? ?(?={_STAMP}|{_DATE}|{_LEVEL}|{_KMSG}|<\d++>)"
_SENDER = rf"(?:(?P<host>{_HOST})\s(?:kern\.[a-z]++ )?)?kernel(?::| - - -) ++"
# Beside a date, the priority is syslog's, and from 8 up its sender is not the kernel, whatever name it gives.
_PRIORITY = rf"<[0-7]>(?:1 )?|<\d++>(?!{_DATE})"

_UPTIME = r"\[ *+\d++\.\d++\] "

# The first two branches are there for speed: they take the commonest forms, which the last would also match.
PREFIX = re.compile(
    rf"{_UPTIME}(?![\w.-]*+ ?(?:kernel|(?<=kernel):)|\[)"
    rf"|(?:[A-Z][a-z][a-z] [ \d]\d |\d\d\d\d-\d\d-\d\dT)[\d:.+Z-]++ (?P<usual_host>{_HOST}) kernel: "
    rf"(?:{_UPTIME}|)(?![\[ ]|message)"
    rf"|{_KMSG}"
    rf"|\s*+(?:{_LEVEL}|{_LABEL}(?:{_LEVEL})?|)(?:{_KMSG}|(?:{_PRIORITY}|)(?:{_DATE}|{_STAMP}|)"
    rf"(?:{_SENDER}(?:message repeated (?P<repeats>\d{{1,9}}) times: \[ *+|)|)(?:{_STAMP}(?:{_STAMP}|)|))",
)
