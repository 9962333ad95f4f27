"""Share one loop among threads and coroutines. scheduler.py joins the parts."""
