//! `nodebaton-ovs` on Debian's real daemons, with the dummy datapath, which needs no privilege.

mod database;
mod gateway;
mod support;
mod switch;
