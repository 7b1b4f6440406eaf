"""Reads power meters over Redfish, Prometheus, SNMP and Modbus TCP.

`poller` keeps each meter's newest `reading` for dimmerd, and starts `helper` processes that do the polling. There each
meter is a `source` of one protocol: `redfish` or `prometheus`, both over `http`; `snmp`; or `modbus`.
"""
