"""The `fedsieve` command. Heavy imports wait until the settings are known to be sound."""
