# Writes the files in this folder: Rscript make.R. It needs haven, data.table and bit64.
rows <- data.frame(
  y = c(1.5, 2.25, NA, 4, 7.5, 6),
  count = c(3L, NA, 1L, 4L, 1L, 5L),
  ok = c(TRUE, FALSE, NA, TRUE, TRUE, FALSE),
  city = c("São Paulo", NA, "NA", "東京", "Lima", "Lima"),
  arm = factor(c("placebo", "drug", NA, "drug", "placebo", "drug"), c("placebo", "drug")),
  grade = ordered(c("low", "high", "mid", "low", NA, "high"), c("low", "mid", "high")),
  day = as.Date("1959-12-30") + c(0:4, NA),
  moment = as.POSIXct("2024-03-01 07:00:00", tz = "America/New_York") + 3600 * 0:5,
  id = bit64::as.integer64(c("9007199254740993", NA, 1:4)),
  row.names = letters[1:6]
)
rows$scaled <- scale(1:6, center = 3, scale = 2)
rows$nested <- as.list(1:6)
saveRDS(rows, "frame.rds")
saveRDS(rows, "frame_version_2.rds", version = 2, compress = "xz")
note <- "not a table"
save(rows, note, file = "frame.RData", compress = "bzip2")

survey <- tibble::tibble(
  y = c(1.5, 2.25, 3, 4, 7.5, 6),
  trust = haven::labelled_spss(c(3, 1, 2, 9, 1, 3), c(none = 1, some = 2, full = 3, refused = 9), 9),
  sex = haven::labelled(c("m", "f", "f", "m", "m", "f"), c(Male = "m", Female = "f"))
)
saveRDS(survey, "labelled.rds")
saveRDS(data.table::data.table(y = survey$y, day = data.table::as.IDate("2024-01-01") + 0:5), "data_table.rds")
saveRDS(list(a = 1, b = "two"), "list.rds")
