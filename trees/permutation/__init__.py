"""Permutation importance, with incremental predictions for this package's trees and forests."""
