"""What the approximate backends share: a search that reaches a target recall.

A backend supplies one operation, `probe_neighbors`, whose recall and cost grow with a search width
(`n_probes` or `ef`). This package chooses the width:

1. `calibration` takes sampled rows as queries when the index is built, and `profile` records how many of
   their true neighbors each width finds.
2. `policy` turns a profile and a target recall into a width for each level of difficulty. The difficulty of
   a query is its mean distance to the neighbors that a first probe finds.
3. `adaptive` applies the policy to a batch, and audits a large batch against exact search.
4. `deepening` builds radius search, and filtered search at a fixed width, from k-nearest searches.

`base` joins these in `ApproximateSearcher`, and `prober` states what they need from a backend.
"""
