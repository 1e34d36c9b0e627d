//! A real Prometheus that scrapes the lab.
