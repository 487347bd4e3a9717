# Usage: Rscript causes.R rows.csv. Prints the seconds, and each row's incidence of death.
library(survival)
rows <- read.csv(commandArgs(TRUE)[1])
seconds <- system.time({
  steps <- lapply(c("death", "relapse"), function(cause) {
    rows$event <- rows$status == cause
    fit <- coxph(Surv(days, event) ~ x0 + x1 + x2 + x3 + x4, rows)
    curves <- survfit(fit, newdata = rows[1:1000, ], se.fit = FALSE)
    diff(rbind(0, curves$cumhaz[curves$time <= 1825, ]))
  })
  total <- steps[[1]] + steps[[2]]
  ending <- exp(total - apply(total, 2, cumsum)) * -expm1(-total)
  incidence <- colSums(ending * steps[[1]] / pmax(total, 1e-300))
})[["elapsed"]]
cat(seconds, incidence)
