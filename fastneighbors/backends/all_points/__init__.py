"""The approximate neighbors of every row at once, which cost less than a query for each row.

1. `candidates` collects each row's nearest rows within overlapping partitions, and then among the neighbors
   of its neighbors. Both steps are dense integer products of small sets of rows.
2. `reranking` computes the exact distances of the nearest candidates.
3. `audit` measures the recall of the candidates on sampled rows, against exact search.
4. `search` adds candidates until the audit passes, and only then reranks all rows.
"""
