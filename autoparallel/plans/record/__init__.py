"""Write a planner's result down as a Plan, with all that its reports show."""
