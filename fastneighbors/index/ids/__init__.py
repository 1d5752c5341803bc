"""The mapping between the positions of a snapshot's rows and the ids that users see.

An index either numbers its rows itself (`sequential`), or stores the user's ids (`table`). Both mappings are
immutable, and cover every position. They include removed rows, which only the snapshot can tell apart.
"""
