"""The drafter designs as torch modules that write their own graphs, and the file that holds a trained one."""
