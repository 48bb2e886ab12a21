"""Jobs whose schedule is `After`: they run when the runs of other jobs end."""
