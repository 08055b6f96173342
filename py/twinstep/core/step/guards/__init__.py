"""The state of the guards against spikes, which lives on the device and is saved with the rest."""
