"""When a schedule is due. Pure: every time is an argument, and every instant is in UTC."""
