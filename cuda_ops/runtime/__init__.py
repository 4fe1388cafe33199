"""Host-side support for the operators: kernel launching, streams, precision and hook detection."""
