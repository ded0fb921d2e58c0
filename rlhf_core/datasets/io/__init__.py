"""Turns files into rows.

`sources.list_sources` finds the files of a kind of data, and `file_formats` reads a file of any format as raw rows.
"""
