//! monitoring on the lab.
