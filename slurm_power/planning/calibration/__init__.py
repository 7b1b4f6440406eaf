"""Compares the nodes' own power samples with a reference meter, and proposes a correction.

`calibrate` runs these steps. `panel` chooses the meter's series and its nodes. `compare` adds the nodes up and pairs
them with the meter (`minutes`), after finding how far the clocks differ (`offset`), and fits one to the other (`fit`).
`proposal` derives the correction and the cap. Any step may stop with a `refusal`.
"""
