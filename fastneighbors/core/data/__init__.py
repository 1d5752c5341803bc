"""Conversion of users' tables and targets to validated numeric arrays."""
