"""The split search: finds the split of one node with the largest gain.

Overview
--------
For each node, `trees.training.grower` calls `node_search.search_node` and then `node_search.finish_search`.
`search_node` samples `max_features` columns without replacement, and passes them in batches to a splitter.
The splitter records the best split so far in `SplitContext.best`. `finish_search` returns a key for each row,
and the rows whose key is at most `best.split_key` go left. Gains come from `trees.criteria`.

`trees.training.preprocessing.select_splitter` chooses one of three splitters for the whole fit:

`DenseSplitter`
    The default. It tries every threshold of each column, by the branch and bound below.
`SingleThresholdSplitter`
    Tries one threshold per column: a random one for extra trees, or the midpoint if no column has more than
    two distinct values.
`SparseSplitter`
    For tables that are mostly zero. It reads only the nonzero entries, and gets the sums over the zeros by
    subtraction from the node's sums.

Branch and bound
----------------
The search returns the same split as sorting each column would, but it usually does not sort:

1. Before training, each value is replaced by its int32 rank in its column (`trees.data.ranks`), and each
   row's ranks are packed into words (`trees.data.packed_ranks`). In a node, a column's ranks become its
   "keys". Missing values and categories are given keys too, in several possible orders. A column with one
   such order is a "candidate".
2. The keys are assigned to ordered bins, afresh in each node, and one pass over the rows fills a histogram.
3. Prefix sums give the exact gain at each "edge" between two bins, and an upper bound on the gain of any
   threshold inside each bin.
4. Once steps 2 and 3 are done for every candidate of the batch, bins whose bound cannot beat the best gain
   are pruned. The rows of the remaining ranges of bins go through steps 2 to 4 again, with finer bins, until
   every bin is pruned or holds one distinct key.

A sweep criterion, such as absolute error, has no bounds. For it, step 2 sorts the keys into one bin per
distinct key, and step 4 is not needed.

Modules
-------
node_search       Column sampling, and the interface that the splitters implement.
plan              The choice of splitter as a value, and the allocation of its scratch memory.
dense             `DenseSplitter`.
word_cache        Its copy of the packed ranks of one subtree.
single_threshold  `SingleThresholdSplitter`.
sparse            `SparseSplitter`.
sort_keys         Step 1: keys for missing values and categories.
binning           Step 2: keys to bins.
threshold_search  Steps 2 to 4 for one candidate.
context           The node being split, its best split, tie-breaking and minimum leaf sizes.
monotonic         Monotonic constraints.
split_encoding    The best split, from keys to the payload and flags of a node.
split_records     All the splits of a tree to its packed nodes.

Arrays that are "padded" have at least `context.PADDING` readable elements after the last row, so that vector
loops need no scalar tail.
"""
