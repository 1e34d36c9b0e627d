//! The figure `provocations`.

use crate::Row;

pub(crate) fn measure() -> Vec<Row> {
    unimplemented!("`provocations` is not built yet")
}
