//! Finds out what the scheduler asks an applicant.

use super::Applicant;
use crate::lifecycle::error::AcquireError;
use crate::lifecycle::facts::Facts;
use crate::lifecycle::{inspection, people, reclaim, renames};
use crate::model::{DeviceRef, State};
use crate::schedule::Question;
use crate::vendor::{VendorError, check_choice};

impl<'a> Applicant<'a> {
    /// Adds to `facts` what the scheduler has asked for. The store is not locked.
    pub(super) fn answer(
        &mut self,
        question: Question,
        mut facts: Facts<'a>,
        state: &State,
        failed: &[DeviceRef],
    ) -> Result<Facts<'a>, AcquireError> {
        let setup = self.setup;
        match question {
            Question::Queue => facts.add_queue(state),
            Question::Holders(leases) => {
                facts.holders = Some(reclaim::check_and_release(setup, state, &leases)?)
            }
            Question::CleanUp(leases) => {
                reclaim::clean_up(setup, state, &leases)?;
                // A reset can change a card's nodes and its health.
                let mut holders = facts.holders.take().unwrap_or_default();
                holders.dead.retain(|dead| !leases.contains(dead));
                facts = Facts { holders: Some(holders), ..self.gather(failed, Some(facts))? };
            }
            Question::Inspect { pool, devices } => {
                inspection::inspect(setup, &mut facts.pools[pool], &devices);
                self.on_cards.extend(people::overlook_own(&mut facts.pools[pool], &self.waiter));
            }
            Question::Renames => {
                renames::check(setup, state)?;
                facts.knows_renames = true;
            }
            Question::Choose { claim, pool, free, count } => {
                let (found, asked) = (&facts.pools[pool], self.waiter.claims[claim].claim.clone());
                let pool =
                    setup.pool(&found.name).expect("only a configured pool has free devices");
                let free: Vec<_> = free.iter().map(|it| found.devices()[*it].clone()).collect();
                let choice = pool.call(setup.call(found), move |vendor, call| {
                    let ids = vendor.choose(call, &free, count, &asked)?;
                    check_choice(&ids, &free, count).map(|()| ids)
                });
                facts.choices.insert(claim, choice.map_err(VendorError::of(pool, "choose"))?);
            }
        }
        Ok(facts)
    }
}
