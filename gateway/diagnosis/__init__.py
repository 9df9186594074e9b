"""What limits a fleet. Feed `symptoms.Symptoms` with records, and give it to `rules.diagnose`. No I/O and no clock."""
