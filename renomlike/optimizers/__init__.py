"""Update rules, schedules, clipping and loss scaling."""
