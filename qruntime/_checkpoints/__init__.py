"""Saving and loading.

A `Source` is a checkpoint's files. A reader (`own_format`, or one of `foreign`) lists them as lazy entries. `naming`
gives the entries the model's names, and a `Loader` checks them, reads them, and installs them. `gguf` has its own
source, entries and export, and `opening` chooses between the two ways in.
"""
