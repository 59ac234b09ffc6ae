"""The searcher, the rungs, the journal and the choice of a winner."""
