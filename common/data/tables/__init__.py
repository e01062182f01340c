"""Tables as people save them: each format gives a `Sheet`, and `read_table` makes it a Dataset."""
