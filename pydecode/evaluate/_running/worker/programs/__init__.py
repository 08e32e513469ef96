"""Programs: functions that call the model several times for one record, many at once."""
