//! The API server as something that fails.

use super::{Lab, output, script};

impl Lab {
    /// Kills it. Until it is back, reads panic too.
    #[track_caller]
    pub fn stop_api_server(&self) {
        self.change_api_server("off");
    }

    /// It accepts connections, and answers nothing.
    #[track_caller]
    pub fn freeze_api_server(&self) {
        self.change_api_server("frozen");
    }

    /// Returns when it is ready, whether it was stopped, frozen or running.
    #[track_caller]
    pub fn start_api_server(&self) {
        self.change_api_server("on");
    }

    #[track_caller]
    fn change_api_server(&self, state: &str) {
        self.assert_exclusive();
        output(script().args(["api", state]));
    }
}
